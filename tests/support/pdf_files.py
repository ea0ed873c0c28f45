"""PDFs written object by object, so that what they show is known without a PDF reader."""

import io
import zlib

import numpy as np
import pypdf


def stream(content, entries=""):
    packed = zlib.compress(content)
    return f"<< {entries} /Filter /FlateDecode /Length {len(packed)} >>\nstream\n".encode() + packed + b"\nendstream"


def pdf_of(pages, objects=(), catalog="", count=None):
    """A page is its dictionary's entries and its content. The other `objects` are numbered from 3."""
    bodies, kids = list(objects), []
    for entries, content in pages:
        bodies.append(stream(content.encode()))
        bodies.append(f"<< /Type /Page /Parent 2 0 R /Contents {len(bodies) + 2} 0 R {entries} >>")
        kids.append(f"{len(bodies) + 2} 0 R")
    tree = f"<< /Type /Pages /Kids [{' '.join(kids)}] /Count {count or len(kids)} >>"
    file, table = b"%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate([f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", tree, *bodies], 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body.encode() if isinstance(body, str) else body)
    size = len(bodies) + 3
    end = f"xref\n0 {size}\n{table}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(file)}\n%%EOF\n"
    return file + end.encode()


def picture(width, height, samples):
    kind = "/Subtype /Image /ColorSpace /DeviceRGB /BitsPerComponent 8"
    return stream(samples, f"{kind} /Width {width} /Height {height}")


def picture_page(width, height, number=3, entries=""):
    """The picture that is object `number` fills it."""
    resources = f"/Resources << /XObject << /Scan {number} 0 R >> >>"
    return f"/MediaBox [0 0 {width} {height}] {resources} {entries}", f"{width} 0 0 {height} 0 0 cm /Scan Do"


def scanned_pdf(images, entries=""):
    """At 72 dpi, each page has exactly its image's pixels."""
    arrays = list(map(np.asarray, images))
    pages = [picture_page(*each.shape[1::-1], number, entries) for number, each in enumerate(arrays, 3)]
    return pdf_of(pages, [picture(*each.shape[1::-1], each.tobytes()) for each in arrays])


def encrypted(file, password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(file))
    writer.encrypt(password, "owner", algorithm="RC4-128")
    writer.write(locked := io.BytesIO())
    return locked.getvalue()
