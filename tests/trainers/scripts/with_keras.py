import keras
import numpy as np
from record import learning_rate, options, publish, stepped


class Watch(keras.callbacks.Callback):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        stepped(self.run, 10 * self.epoch + batch + 1)


keras.utils.set_random_seed(0)
x = np.random.randn(40, 4).astype("float32")
y = x.sum(1, keepdims=True)
for run, epochs in enumerate(options.epochs):
    layers = keras.layers
    model = keras.Sequential([layers.Dense(16), layers.Dropout(0.1), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(learning_rate(run, 0.02), momentum=0.5), "mse")
    history = model.fit(
        x,
        y,
        batch_size=4,
        epochs=epochs,
        validation_data=(x, y),
        callbacks=[Watch(run)],
    ).history
    publish(run, model.get_weights(), score=history["val_loss"][-1], losses=history["loss"])
