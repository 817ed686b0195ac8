"""What every part of keyvm uses, such as errors, settings, logs and the home."""
