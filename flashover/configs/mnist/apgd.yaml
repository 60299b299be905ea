# APGD with the cross-entropy and then the targeted DLR loss, at L∞ 0.3.
attacks+:
  - {class_path: APGD, init_args: {eps: 0.3}}
  - {class_path: APGD, init_args: {eps: 0.3, loss: dlr}}
