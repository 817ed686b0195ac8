"""What a request to change a workspace means just now, and storing that before anything is done."""
