"""Write tests/samples/python2 with Python 2.7 and NumPy 1.11: python2.7 tools/python2_dumps.py FOLDER"""

import collections
import os
import pickle
import sys

import cPickle
import numpy as np


class OldStyle:
    pass


def main(folder):
    random = np.random.RandomState(0)  # its stream is the same in every NumPy, so the tests can repeat it
    kernel, bias = random.randn(3, 3, 4, 8).astype("float32"), random.randn(8).astype("float32")
    holder = OldStyle()
    holder.turned = np.asfortranarray(kernel[0, :, :, :2]).astype(">f8")
    saved = {
        "conv1": [kernel, bias],
        b"caf\xc3\xa9": collections.OrderedDict([(b"gain".decode(), bias[0])]),
        "holder": holder,
    }
    np.save(os.path.join(folder, "dict.npy"), saved)
    np.savez_compressed(os.path.join(folder, "arrays.npz"), **saved)
    for protocol, module in enumerate((cPickle, pickle, cPickle)):
        with open(os.path.join(folder, "protocol" + str(protocol) + ".pkl"), "wb") as file:
            module.dump(saved, file, protocol)


if __name__ == "__main__":
    main(sys.argv[1])
