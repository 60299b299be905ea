# PGD at L∞ 0.3.
attacks+:
  - {class_path: PGD, init_args: {eps: 0.3}}
