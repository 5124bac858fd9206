// Divides each channel by a power of the sum of squares over SIZE channels around it.
//   x, y  PIXELS of CHANNELS, X_ROW and Y_ROW apart. An item computes one channel of one pixel.
const int pixel = item / CHANNELS, channel = item % CHANNELS, first = channel - (SIZE - 1) / 2;
__global const float *channels = x + pixel * X_ROW;

float sum = 0.0f;
for (int i = MAX(0, first); i < MIN(CHANNELS, first + SIZE); i++) sum += channels[i] * channels[i];
y[pixel * Y_ROW + channel] = channels[channel] * vexp(-{{ beta }} * vlog({{ bias }} + {{ alpha }} * sum));
