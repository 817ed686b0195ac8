"""Operations are the stored changes to a workspace's state. Each kind has a class and a file."""
