# FGSM at L∞ 0.3.
attacks+:
  - {class_path: FGSM, init_args: {eps: 0.3}}
