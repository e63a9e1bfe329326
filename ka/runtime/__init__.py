"""Released paths, which backends import and pickles name. Each module only re-exports."""
