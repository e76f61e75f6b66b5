"""This package writes run folders, reads them back and migrates their old formats. It imports no torch."""
