# The gradient-free Square attack at L∞ 8/255.
attacks+:
  - {class_path: Square, init_args: {eps: 8/255}}
