from runtimes.images.conftest import debian, importer, registry, relay, shared_shelf, tools

__all__ = ["debian", "importer", "registry", "relay", "shared_shelf", "tools"]
