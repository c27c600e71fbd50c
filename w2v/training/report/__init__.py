"""What `w2v report` shows: the records of runs, their charts, and the page."""
