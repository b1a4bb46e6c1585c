# With it, nnsight puts .save on every object, which breaks uploads over 1 MiB.
APP:
  PYMOUNT: false
