# FGSM at L∞ 8/255.
attacks+:
  - {class_path: FGSM, init_args: {eps: 8/255}}
