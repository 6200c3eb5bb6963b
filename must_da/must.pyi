from must import *
