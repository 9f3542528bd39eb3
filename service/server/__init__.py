"""`topwork serve`: the job queue, the HTTP API and the page."""
