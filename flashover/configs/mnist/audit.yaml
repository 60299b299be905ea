# The strongest check at L∞ 0.3.
attacks+:
  - {class_path: Audit, init_args: {eps: 0.3}}
