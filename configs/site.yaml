# Two network cameras and your own model, on a box that has other work to do.
model:
  name: vit_small_patch16_224.augreg_in21k_ft_in1k   # the architecture that you trained
  checkpoint: gate.safetensors                       # paths start at this file's folder
  labels: labels.txt

sources:
  - name: gate
    uri: rtsp://viewer@gate.example/stream
    password_credential: gate        # LoadCredential=gate:... in the unit
    roi: [0.25, 0.0, 0.5, 1.0]       # left, top, width, height
    max_fps: 5
  - name: yard
    uri: http://yard.example/video.mjpg
    rotate: 90
    max_fps: 2

adapt:
  calibration: site.safetensors      # from `ottad calibrate`

budget:
  gflops_per_s: 100
  memory_mb: 2000
  latency_ms: 1000

mqtt:
  host: localhost
