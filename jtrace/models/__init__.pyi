from .architectures import ARCHITECTURES as ARCHITECTURES
from .loading import create as create
from .loading import load as load
from .network import Config as Config
from .network import Network as Network
from .network import TextNetwork as TextNetwork
from .preprocessing import Preprocessing as Preprocessing
from .torch_loading import load_torch as load_torch
