"""Backing up, restoring and reinstating."""
