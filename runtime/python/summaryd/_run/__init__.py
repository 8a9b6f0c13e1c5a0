"""What `summaryd run` loads into a script."""
