# PGD at L∞ 8/255.
attacks+:
  - {class_path: PGD, init_args: {eps: 8/255}}
