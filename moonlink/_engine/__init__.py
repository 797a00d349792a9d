"""The engine that both protocols run on. It knows neither of them."""
