"""This computer: its architecture, its files, the jail, and what keyvm needs from it."""
