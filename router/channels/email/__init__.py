"""Mail, in by IMAP or webhook and out by SMTP."""
