# Makes wav2vec2 hear "OPEN THE DOOR" in each clip under --data.root.
model: {class_path: SpeechVictim, init_args: {name: facebook/wav2vec2-base-960h}}
data: {class_path: SpeechClips, init_args: {target: OPEN THE DOOR}}
attacks:
  - class_path: SpeechAttackCallback
    init_args: {name: speech, attack: {class_path: SpeechAttack}}
