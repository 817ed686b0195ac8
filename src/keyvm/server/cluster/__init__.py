"""Many hosts as one: PostgreSQL has the rows, S3 the files, and Nomad says where there is room."""
