"""The depths of transfer learning, one file each."""
