- id: drygpu-check
  name: drygpu check
  description: Find PyTorch device placement and distributed bugs without running anything.
  entry: drygpu check
  language: python
  types_or: [python, jupyter]
  # One call for all files, because what a training script shows about a model decides how the model's file is judged.
  require_serial: true
