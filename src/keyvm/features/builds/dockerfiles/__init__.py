"""Building a template from a Dockerfile."""
