site_name: hf_quant_plugin
site_description: A quantization backend for Hugging Face transformers
theme:
  name: readthedocs
  highlightjs: false
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - methods.md
      - command.md
      - calibration.md
      - trellis.md
      - data.md
      - fine-tuning.md
      - serving.md
      - sharing.md
      - embeddings.md
      - import-export.md
      - gguf.md
      - ollama.md
      - mlx.md
      - onnx.md
      - migrating.md
  - Models and hardware:
      - models.md
      - remote-code.md
      - fusion.md
      - cache.md
      - gpu.md
      - distributed.md
  - Reference:
      - usage.md
      - format.md
      - limits.md
      - patches.md
      - benchmarks.md
  - Development:
      - contributing.md
      - architecture.md
      - gpu-kernels.md
