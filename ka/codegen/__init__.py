"""Released paths, which backends that print C import. Each module only re-exports, under the released names."""
