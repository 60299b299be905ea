# APGD with the cross-entropy and then the targeted DLR loss, at L∞ 8/255.
attacks+:
  - {class_path: APGD, init_args: {eps: 8/255}}
  - {class_path: APGD, init_args: {eps: 8/255, loss: dlr}}
