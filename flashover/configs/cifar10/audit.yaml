# The strongest check at L∞ 8/255.
attacks+:
  - {class_path: Audit, init_args: {eps: 8/255}}
