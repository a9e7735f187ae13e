"""What keeps programs working that were written against an earlier release. Nothing new is added here."""
