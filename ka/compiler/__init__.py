"""From Python source to IR, and from IR to IR. Nothing here knows of devices or arrays in memory."""
