"""Facts about a kernel's IR. An analysis changes nothing."""
