"""Writing and applying layers, whose format is in keyvm.protocol.layers."""
