"""Work on files: single photos, whole data sets, their stored results and reports."""
