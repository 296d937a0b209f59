"""What a pure policy cannot do for itself: getting its weights."""

from mlsched.weights.choosing import choose as choose
from mlsched.weights.choosing import kind_of as kind_of
from mlsched.weights.choosing import make_policy as make_policy
from mlsched.weights.files import describe as describe
from mlsched.weights.files import dump as dump
from mlsched.weights.files import load as load
from mlsched.weights.files import read as read
from mlsched.weights.files import shipped as shipped
