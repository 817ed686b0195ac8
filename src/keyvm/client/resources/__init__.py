"""The client's classes for each resource of the API, such as files, ports and templates."""
