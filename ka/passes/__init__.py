"""Released paths, which backends import. Each module only re-exports."""
