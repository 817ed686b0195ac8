"""The bucket, which has the files of every workspace and volume, and a node's copies of them."""
