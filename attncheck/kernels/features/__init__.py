"""A kernel's features, by topic, and the lists that follow from their definitions."""

from attncheck.kernels.features import caches, inputs, masks, packing, positions, scores, training
from attncheck.kernels.features.definition import KernelFeature

# In the order that they are built and shrunk.
TOPICS = (packing, caches, positions, scores, masks, training, inputs)
FEATURES = tuple(each for topic in TOPICS for each in vars(topic).values() if isinstance(each, KernelFeature))
FEATURE_OF = {feature.field: feature for feature in FEATURES}

FIELD_OF_KEYWORD = {keyword: feature.field for feature in FEATURES for keyword in feature.keywords}
# For declarations of what goes together, which can also name these two.
FIELD_OF_NAME = FIELD_OF_KEYWORD | {"backward": "grads", "gqa": "group"}
KEYWORDS = (*FIELD_OF_KEYWORD, *(keyword for feature in FEATURES for keyword in feature.extra_keywords), "variant")
WHEN_OFF = {keyword: value for feature in FEATURES for keyword, value in feature.when_off.items()}

# Each tensor's axes, from the last one back: batch, head, group (a KV head), query and key.
AXES = dict.fromkeys(("q", "dout"), "bhq.") | dict.fromkeys(("k_new", "v_new"), "bgq.")
AXES |= dict.fromkeys(caches.IN_SLOTS, "bgk.")
AXES |= {feature.keywords[0]: feature.axes for feature in FEATURES if feature.axes}

HIDING = tuple(feature.field for feature in FEATURES if feature.hides_keys)
POSITIONAL = tuple(feature.field for feature in FEATURES if feature.positional)
