"""Building templates, inside scratch machines."""
