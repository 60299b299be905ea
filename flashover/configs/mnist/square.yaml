# The gradient-free Square attack at L∞ 0.3.
attacks+:
  - {class_path: Square, init_args: {eps: 0.3}}
