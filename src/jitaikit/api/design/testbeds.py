"""The public functions `load_testbed` and `synthetic_testbed`, with argument coercion."""

from jitaikit.api.arguments import coerce_arguments
from jitaikit.testbeds import loader, synthetic

load_testbed = coerce_arguments(loader.load_testbed)
synthetic_testbed = coerce_arguments(synthetic.synthetic_testbed)
