"""The scenes, in one file for each kind. `scene.py` describes their fields. All are model-labelled."""
