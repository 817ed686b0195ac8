"""What organizations use, and what their plans allow."""
