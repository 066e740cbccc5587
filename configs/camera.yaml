# One USB camera, with every default. `ottad init` writes a config that lists all the keys.
sources:
  - name: usb
    uri: 0          # or a path under /dev/v4l/by-id, which survives replugging
    max_fps: 5
