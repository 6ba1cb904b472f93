"""`loomwork view`: a local page that shows a run, also while it is going. See docs/viewer.md."""
