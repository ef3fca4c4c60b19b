//! The few shapes that the charts need.

pub const SMALL_PRINT: &str = "text-anchor='middle' fill='#555'";

#[derive(Default)]
pub struct Picture(String);

impl Picture {
    pub fn text(&mut self, x: f64, y: usize, style: &str, text: &str) {
        self.0 += &format!("<text x='{x:.0}' y='{y}' {style}>{text}</text>\n");
    }

    pub fn path(&mut self, colour: &str, path: &str) {
        self.0 += &format!("<path stroke='{colour}' stroke-width='1.3' d='{path}'/>\n");
    }

    pub fn bar(&mut self, x: f64, y: usize, width: f64, colour: &str) {
        self.0 += &format!("<rect x='{x}' y='{y}' width='{width:.0}' height='12' fill='{colour}'/>\n");
    }

    pub fn finish(self, width: f64, height: usize) -> String {
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/>\n{}</svg>\n",
            self.0
        )
    }
}
