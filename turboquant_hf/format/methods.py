"""Every method, by the name that recipes and saved files give it."""

from turboquant_hf.format import allotted
from turboquant_hf.format.fitted import Centred, Fitted
from turboquant_hf.format.method import Method
from turboquant_hf.format.polar import Polar
from turboquant_hf.format.published import Published

METHODS: dict[str, Method] = {
    method.name: method for method in (*allotted.METHODS, Fitted(), Centred(), Published(), Polar())
}
