import base64
import io

from PIL import Image


def draw(width=256, height=256, colors=("red",), layout="left_right", **_):
    """As the toy cases describe their images."""
    image = Image.new("RGB", (width, height), colors[-1])
    image.paste(colors[0], (0, 0, width, height // 2) if layout == "top_bottom" else (0, 0, width // 2, height))
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_base64(description):
    return base64.b64encode(saved(draw(**description))).decode()


def image_part(**description):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(description)}"}}
